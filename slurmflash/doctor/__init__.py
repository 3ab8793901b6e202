"""`slurmflash doctor`: tries what a job will rely on, and says what to change."""
