"""What any torch task needs: a device, a distributed optimizer, and fast layers."""
