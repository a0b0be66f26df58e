// The sign-in form. The printed URL carries the token in its fragment, which browsers do not send.
import { getElement, sendRequest } from "./common.js";

const form = getElement("login");
const { name, token } = form.elements;
name.value = localStorage.getItem("name") ?? "";
token.value = new URLSearchParams(location.hash.slice(1)).get("token") ?? "";
history.replaceState(null, "", location.pathname + location.search);

form.onsubmit = async (event) => {
  event.preventDefault();
  try {
    await sendRequest("/login", { name: name.value, token: token.value });
    localStorage.setItem("name", name.value);
    const nextPath = new URLSearchParams(location.search).get("next") ?? "";
    location.replace(/^\/slides\/\w+$/.test(nextPath) ? nextPath : "/");
  } catch (error) {
    Object.assign(getElement("error"), { hidden: false, textContent: `Not signed in: ${error.message}.` });
  }
};
