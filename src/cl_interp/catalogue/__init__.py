"""What the report shows of single features, classes and images, over the whole run."""
