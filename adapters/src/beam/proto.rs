//! The numbers of the fields that the gateway reads or writes, named as in `beta9.clients` of Beam's SDK 0.1.291.

use crate::wire::proto::fields;

fields! {
    /// Any request about one sandbox. Those about a process have `PID`, and those about a file `CONTAINER_PATH`.
    AnySandboxRequest { CONTAINER_ID = 1, PID = 2, CONTAINER_PATH = 2 }
    /// Most replies about one sandbox.
    AnySandboxResponse { OK = 1, ERROR_MSG = 2 }
    Autoscaler { TYPE = 1, MAX_CONTAINERS = 2, TASKS_PER_CONTAINER = 3, MIN_CONTAINERS = 4 }
    BuildImageRequest { PYTHON_VERSION = 1, EXISTING_IMAGE_URI = 4, IGNORE_PYTHON = 12 }
    BuildImageResponse { IMAGE_ID = 1, MSG = 2, DONE = 3, SUCCESS = 4 }
    Container { CONTAINER_ID = 1 }
    CreateObjectRequest { OBJECT_METADATA = 1, HASH = 2, SIZE = 3, OVERWRITE = 4, SUPPORTS_PUT_HEADERS = 5 }
    CreateObjectResponse { OK = 1, OBJECT_ID = 2, PRESIGNED_URL = 3, ERROR_MSG = 4, PUT_HEADERS = 5 }
    CreatePodRequest { STUB_ID = 1 }
    CreatePodResponse { OK = 1, CONTAINER_ID = 2, ERROR_MSG = 3 }
    GetOrCreateStubRequest {
        OBJECT_ID = 1, IMAGE_ID = 2, STUB_TYPE = 3, NAME = 4, PYTHON_VERSION = 5, CPU = 6, MEMORY = 7, GPU = 8,
        RETRIES = 10, TIMEOUT = 11, KEEP_WARM_SECONDS = 12, WORKERS = 13, MAX_PENDING_TASKS = 15, VOLUMES = 16,
        FORCE_CREATE = 17, CALLBACK_URL = 19, AUTHORIZED = 20, SECRETS = 21, AUTOSCALER = 22, TASK_POLICY = 23,
        CONCURRENT_REQUESTS = 24, EXTRA = 25, CHECKPOINT_ENABLED = 26, GPU_COUNT = 27, ENTRYPOINT = 30, PORTS = 31,
        ENV = 32, APP_NAME = 33, TCP = 37, BLOCK_NETWORK = 38, ALLOW_LIST = 39, DOCKER_ENABLED = 40, POOL = 41,
        DISKS = 44, USE_VM = 50,
    }
    GetOrCreateStubResponse { OK = 1, STUB_ID = 2, ERR_MSG = 3 }
    HeadObjectRequest { HASH = 1, SUPPORTS_PUT_HEADERS = 2 }
    HeadObjectResponse { OK = 1, EXISTS = 2, OBJECT_ID = 3, USE_WORKSPACE_STORAGE = 6 }
    ListContainersResponse { CONTAINERS = 1, OK = 2, ERROR_MSG = 3 }
    ObjectMetadata { NAME = 1, SIZE = 2 }
    ProcessInfo { ENV = 5 }
    PutObjectRequest { OBJECT_CONTENT = 1, OBJECT_METADATA = 2, HASH = 3 }
    PutObjectResponse { OK = 1, OBJECT_ID = 2, ERROR_MSG = 3 }
    TaskPolicy { TIMEOUT = 1, MAX_RETRIES = 2 }
    VerifyImageBuildRequest { EXISTING_IMAGE_URI = 5 }
    VerifyImageBuildResponse { IMAGE_ID = 1, EXISTS = 3 }
}

// The names of these start with `PodSandbox` there.
fields! {
    CreateDirectoryRequest { MODE = 3 }
    CreateImageFromFilesystemRequest { STUB_ID = 1, CONTAINER_ID = 2 }
    CreateImageFromFilesystemResponse { IMAGE_ID = 3 }
    DownloadFileRequest { LENGTH = 4 }
    DownloadFileResponse { DATA = 3 }
    ExecRequest { COMMAND = 2, CWD = 3, ENV = 4, SECRETS = 6 }
    ExecResponse { OK = 1, PID = 3, DONE = 4, EXIT_CODE = 5, STDOUT = 6, STDERR = 7 }
    ExposePortRequest { STUB_ID = 2, PORT = 3 }
    FindInFilesRequest { PATTERN = 3 }
    ListProcessesResponse { PROCESSES = 3 }
    ListUrlsResponse { ERROR_MSG = 3 }
    ReplaceInFilesRequest { PATTERN = 3, NEW_STRING = 4 }
    StatusResponse { EXIT_CODE = 4 }
    StderrResponse { STDERR = 3 }
    StdoutResponse { STDOUT = 3 }
    UpdateNetworkPermissionsRequest { STUB_ID = 2, BLOCK_NETWORK = 3, ALLOW_LIST = 4 }
    UpdateTtlRequest { TTL = 2 }
    UploadFileRequest { MODE = 3, DATA = 4, OFFSET = 5 }
}
