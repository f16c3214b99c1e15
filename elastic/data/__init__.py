"""From users' files to a token store, and from there to the plan of a step."""
