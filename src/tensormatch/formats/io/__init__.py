"""Reading and writing bytes: files, archive members, and views of the values in them."""
