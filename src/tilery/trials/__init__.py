"""What every tuner needs: isolated workers, a fair way to time, and a record of what was tried."""
