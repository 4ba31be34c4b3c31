# sandgate agents apply -f agents.yaml
agents:
  - id: spiffe://corp.test/payments/*
    owner: payments
    purpose: Fixes failing tests in the payment services
    groups: [payments]
  - id: spiffe://corp.test/payments/release
    owner: payments
    purpose: Ships the payment services
    groups: [payments, deployers]
    risk: high
  - id: spiffe://corp.test/research/*
    owner: research
    purpose: Trains and evaluates models
    groups: [research]
  - id: spiffe://corp.test/support/*
    owner: support
    purpose: Reproduces customers' problems
    groups: [support]
