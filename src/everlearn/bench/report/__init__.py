"""An experiment's tables, figures and page."""
