"""Published models: a file for each family, which builds it from ordinary layers."""
