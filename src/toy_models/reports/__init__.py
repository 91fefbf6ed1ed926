"""One module for each command: it runs the experiment and explains the result."""
