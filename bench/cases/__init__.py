"""The cases, by area. A function marked `@case` is one row, selected by its name."""
