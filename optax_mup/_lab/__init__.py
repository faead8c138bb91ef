"""The command line. It uses only the library's public API."""
