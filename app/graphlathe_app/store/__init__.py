"""The database and the artifact store: all that the API and the workers share."""
