"""The image registry: content-addressed blobs on disk, and each team's ownership of them."""
