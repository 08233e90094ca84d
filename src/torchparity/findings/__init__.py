"""From failing cases to findings: shrinking, triggers, confirming and grouping."""
