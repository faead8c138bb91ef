"""The command line. It trains and measures through the library's public API alone."""
