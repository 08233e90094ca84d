"""DTensor placement rules: a validator that simulates ranks, and corrected rules to import."""
