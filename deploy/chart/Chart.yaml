apiVersion: v2
name: tidecell
description: A scheduler for GPU clusters that teams share between services, training and batch work
type: application
version: 0.2.0-dev0
appVersion: 0.2.0.dev0
keywords: [scheduler, gpu, batch]
