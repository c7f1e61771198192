"""What the tests share: a scripted model server and a scratch workspace."""
