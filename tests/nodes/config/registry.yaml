version: 0.1
storage:
  filesystem: {rootdirectory: registry}
http:
  addr: 10.200.0.1:5000
