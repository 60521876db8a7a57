"""Who computes the update, and when: Hogwild workers, a synchronous chief, or actors and a learner."""
