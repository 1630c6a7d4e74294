"""Installing, upgrading and removing the SQL."""
