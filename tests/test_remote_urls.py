import pytest

from gpudcis.errors import InputError
from gpudcis.remote.base import check_url


@pytest.mark.parametrize("password", ["hunter2", "hunter2/a", "/hunter2"])
def test_url_with_password_is_refused_without_quoting_it(password):
    with pytest.raises(InputError, match="credentials") as error:
        check_url(f"s3://key:{password}@bucket/a.svs", ("s3",))
    assert "hunter2" not in str(error.value)


def test_url_with_at_sign_in_its_path_is_accepted():
    assert check_url("https://host:8443/hook/a@b", ("https",)).netloc == "host:8443"
