# A cluster for the dask-kubernetes operator. The image needs the client's versions of Python, Dask and locograd.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: locograd
spec:
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: registry.example/locograd:0.2.0.dev0
          args: [dask, scheduler]
          ports:
            - {name: tcp-comm, containerPort: 8786}
            - {name: http-dashboard, containerPort: 8787}
    service:
      type: ClusterIP
      selector: {dask.org/cluster-name: locograd, dask.org/component: scheduler}
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard}
  worker:
    replicas: 4
    spec:
      terminationGracePeriodSeconds: 60  # for an evicted worker to hand over its state
      containers:
        - name: worker
          image: registry.example/locograd:0.2.0.dev0
          # Kubernetes restarts a worker itself, and a nanny would allow the handover only a few seconds.
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --no-nanny, --nthreads, "4", --memory-limit, 15GiB,
                 --preload, locograd]
          resources:
            limits: {cpu: "4", memory: 16Gi}
