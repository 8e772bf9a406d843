"""What the GPU and CPU back ends share."""
