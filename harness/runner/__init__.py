"""Plans cells, and makes a result of each. It knows no engine by name."""
