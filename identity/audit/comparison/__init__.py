"""What differs between two reports, launch sets or cubins."""
