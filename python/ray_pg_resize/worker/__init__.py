"""Names that released processes pickle by path, and that nothing else would keep here.

A pickle outlives its release: Ray restarts actors and retries tasks from what their creator
exported, and processes of several releases exchange handles and errors. So these paths stay:

    worker.hooks.arrive               in every function and class that is sent to a group
    worker.client.NoAnswerError       in tasks' errors
    service.actor.ResizeService       the service's actor, which imports service.service.Service
    group.ResizablePlacementGroup     handles
    executor.executor._call           the executor's plain callables
    bundle.*, errors.*, serve.errors.*, protos.*

tests/unit/test_released_names.py pins them.
"""
