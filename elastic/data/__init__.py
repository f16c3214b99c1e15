"""From users' files to a memory-mapped token store, and from there to the plan of a step."""
