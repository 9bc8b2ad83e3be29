from tilery.schedule.plan import Plan
def default_plan(kernel, target, constants):
    return Plan()
