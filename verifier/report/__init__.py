"""Results, and their forms as JSON, JUnit XML and HTML."""
