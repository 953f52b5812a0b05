"""Files on disk, in buckets and on the Hub, with their locks, checksums and format versions."""
