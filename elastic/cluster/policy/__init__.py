"""The driver's decisions, as functions of what it saw and when. Nothing here imports Ray or reads a clock."""
