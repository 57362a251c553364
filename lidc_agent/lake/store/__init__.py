"""The lake's tables. All of its SQL is here."""
