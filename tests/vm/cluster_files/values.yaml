# The guest has one CPU, most of which the tests' own pods need.
server:
  resources:
    requests: {cpu: 100m}
image: {repository: "localhost:5000/tidecell", tag: "1"}
