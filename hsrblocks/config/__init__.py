"""YAML configuration: loading with inheritance, and validation."""
