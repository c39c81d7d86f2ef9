"""The worker: runs submissions at the site with the data. It makes only outbound connections."""
