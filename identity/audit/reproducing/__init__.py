"""`identity reproduce`: running a script again and again, until we know where its bits part."""
