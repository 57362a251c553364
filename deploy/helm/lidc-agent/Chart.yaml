apiVersion: v2
name: lidc-agent
description: Run named computations on any partner's cluster, with no central controller
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
