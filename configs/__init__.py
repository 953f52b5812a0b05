"""The bundled configs. Each is the only place that wires its job together."""
