"""The Kubernetes backend: each attempt is a Job, whose one pod has its folders on the lake's volume."""
