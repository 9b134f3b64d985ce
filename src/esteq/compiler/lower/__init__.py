"""From a record of all the rows to a program for one block of them."""
