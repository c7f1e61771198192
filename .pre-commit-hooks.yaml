- id: foldrun-check
  name: foldrun check
  description: Checks the agents, flows and tools of a foldrun workspace.
  entry: foldrun check
  language: python
  # A change to one file can break another, so the whole workspace is checked.
  pass_filenames: false
  always_run: true
