"""The bundled configs. Each chooses the parts of one job."""
