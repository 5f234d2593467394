"""One model on several machines. Node 0 has the scheduler; the others have only ranks."""
