"""What teaching and the recipe share: their flags' parser, the starter, the output folder and progress."""
