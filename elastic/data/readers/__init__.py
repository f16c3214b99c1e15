"""Rows from a file of any form. The same documents give the same rows in every form."""
