"""The home's tables. All of the package's SQL is here."""
