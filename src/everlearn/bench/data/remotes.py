"""Where the public sets are published, and their checksums, by file name."""

from everlearn.bench.data.downloads import Remote

_TORONTO = "https://www.cs.toronto.edu/~kriz"
# Both papers use CODA-Prompt's split of ImageNet-R.
_SPLITS = (
    "https://raw.githubusercontent.com/GT-RIPL/CODA-Prompt/"
    "6417d4f68754be68b697c7ca2323ee61e791e1a3/dataloaders/splits"
)
_VISDA = "http://csr.bu.edu/ftp/visda/2019/multi-source"

_ALL = [
    Remote(
        f"{_TORONTO}/cifar-100-binary.tar.gz",
        "sha256:58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        "cifar-100-binary",
        "train.bin",
    ),
    Remote(
        f"{_TORONTO}/cifar-100-python.tar.gz",
        "md5:eb9058c3a382ffc7106e4002c42a8d85",
        "cifar-100-python",
        "meta",
    ),
    Remote(
        "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar",
        "md5:a61312130a589d0ca1a8fca1f2bd3337",
        "imagenet-r",
        "n01443537",
    ),
    Remote(
        f"{_SPLITS}/imagenet-r_train.yaml",
        "sha256:6bcaa14ca9359915ac3a44c48ae71388146385686eb15da79a37844421a0b845",
    ),
    Remote(
        f"{_SPLITS}/imagenet-r_test.yaml",
        "sha256:57275ac242d68983a4f39ccb81ec34f48b1bd920b9cd79e6e8040d7c042db02a",
    ),
    Remote(
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        "md5:97eceeb196236b17998738112f37df78",
        "CUB_200_2011",
        "images.txt",
    ),
    Remote(
        f"{_VISDA}/groundtruth/clipart.zip",
        "sha256:f8f248a3e8bbc9868c523ae24e6601b4c2ad102afc60c0efeb4f3255df22354d",
        "clipart",
    ),
    Remote(
        f"{_VISDA}/real.zip",
        "sha256:d7fe010b430c5b510f85d657d38c4a1924822695fabea4fef57bd00dba251d63",
        "real",
    ),
    Remote(
        f"{_VISDA}/infograph.zip",
        "sha256:891e14f476317e97b6f06d6498c11d0a5b8d0c8b57210765ed9beb072da611fa",
        "infograph",
    ),
    Remote(
        f"{_VISDA}/sketch.zip",
        "sha256:23a7dbae7016b343e934399beaa8a68728fb5e570ebe2c71df9b75cf91c499fc",
        "sketch",
    ),
    Remote(
        f"{_VISDA}/groundtruth/painting.zip",
        "sha256:fa47e6d405503ea0286cabd767f176bd30e988b63ddd7b9db16cf030c9770015",
        "painting",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/clipart_test.txt",
        "sha256:62c8e36aaba1c41ad9e249099739707220a44c08f167b37ef420f34a31628a6b",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/clipart_train.txt",
        "sha256:affdadf5f95a7583e6b98030a3d35007e2613ee4dd942393c5a705ec2b429312",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/real_test.txt",
        "sha256:2b3f75bcde309aeb5931292084b2162e936b5f189e3bb1ad716f0f74c460864c",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/real_train.txt",
        "sha256:19d483256d24aef19e581b65eda8333fd918aef3eb733fe499ff384120e3a289",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/infograph_test.txt",
        "sha256:413cfa54ac92e7e6b242f4f09fbd9c8ace85c4deaf3cb6c81ff6b68264460136",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/infograph_train.txt",
        "sha256:36b44cbd41a2915e0dc73b4f4be8862a6f3c220f93c8d63fb2439beeae3aefda",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/sketch_test.txt",
        "sha256:3fb48fca18c507c4321f007c3f62b308ec232ff6928cbfe2af64e76ec366e840",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/sketch_train.txt",
        "sha256:72f4bc6afa5702a1ccba800d0053c1427de87439dfaf246dbc9a2e71abfec54f",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/painting_test.txt",
        "sha256:11472b13b5188e09f06918b12eebb660588c97a20e43e268d9b02e3e37eb8f97",
    ),
    Remote(
        f"{_VISDA}/domainnet/txt/painting_train.txt",
        "sha256:f1da38d50a702fddf1329f85bc607d7a2abcae7e6aec75e1fd49cc1bd340d47b",
    ),
]
REMOTES = {remote.name: remote for remote in _ALL}
