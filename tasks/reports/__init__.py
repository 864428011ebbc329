"""Tables, figures and reports: pure functions of stored results."""
