"""The review application: a web server over an output directory."""
