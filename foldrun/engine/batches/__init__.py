"""Model calls that go through a provider's batch API.

Such a call is a pending effect. The walk queues it (`calls.py`), and once nothing else can move the queue is
sent (`submit.py`). Before a later walk, the replies are recorded as if each step had made its call
(`collect.py`), so that walk finds them as it does after any resume.
"""
