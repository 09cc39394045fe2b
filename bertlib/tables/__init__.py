"""Users' tables: their form, their columns and their labels."""
