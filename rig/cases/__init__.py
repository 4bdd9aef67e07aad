"""Creating scenarios from real calls and reports, and importing, exporting and editing them."""
