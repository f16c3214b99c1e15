"""Running the driver as a Ray job, and submitting it again when the job or the head is lost."""
